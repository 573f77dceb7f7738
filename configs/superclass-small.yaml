# 20-split CIFAR-100, a task for each superclass, sized for two CPU cores.
extends: cifar100-small
tasks:
  - {name: aquatic mammals, classes: [beaver, dolphin, otter, seal, whale]}
  - {name: fish, classes: [aquarium fish, flatfish, ray, shark, trout]}
  - {name: flowers, classes: [orchid, poppy, rose, sunflower, tulip]}
  - {name: food containers, classes: [bottle, bowl, can, cup, plate]}
  - {name: fruit and vegetables, classes: [apple, mushroom, orange, pear, sweet pepper]}
  - {name: household electrical devices, classes: [clock, keyboard, lamp, telephone, television]}
  - {name: household furniture, classes: [bed, chair, couch, table, wardrobe]}
  - {name: insects, classes: [bee, beetle, butterfly, caterpillar, cockroach]}
  - {name: large carnivores, classes: [bear, leopard, lion, tiger, wolf]}
  - {name: large man-made outdoor things, classes: [bridge, castle, house, road, skyscraper]}
  - {name: large natural outdoor scenes, classes: [cloud, forest, mountain, plain, sea]}
  - {name: large omnivores and herbivores, classes: [camel, cattle, chimpanzee, elephant, kangaroo]}
  - {name: medium mammals, classes: [fox, porcupine, possum, raccoon, skunk]}
  - {name: non-insect invertebrates, classes: [crab, lobster, snail, spider, worm]}
  - {name: people, classes: [baby, boy, girl, man, woman]}
  - {name: reptiles, classes: [crocodile, dinosaur, lizard, snake, turtle]}
  - {name: small mammals, classes: [hamster, mouse, rabbit, shrew, squirrel]}
  - {name: trees, classes: [maple tree, oak tree, palm tree, pine tree, willow tree]}
  - {name: vehicles 1, classes: [bicycle, bus, motorcycle, pickup truck, train]}
  - {name: vehicles 2, classes: [lawn mower, rocket, streetcar, tank, tractor]}
