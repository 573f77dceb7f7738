# The first 100 of 120 Super-NaturalInstructions tasks. The other 20 are spare, for choosing settings.
model: HuggingFaceTB/SmolLM2-135M-Instruct
zero_shot: false
scoring: ends

task_defaults:
  format: superni
  train: ${PARSP_DATA}/text/superni/tasks#0-80%
  test: ${PARSP_DATA}/text/superni/tasks#80-100%
  metric: rouge-l
  max_train_rows: 64
  max_test_rows: 24
tasks:
  - {name: t001, options: {task: 1}}
  - {name: t002, options: {task: 2}}
  - {name: t003, options: {task: 3}}
  - {name: t004, options: {task: 4}}
  - {name: t005, options: {task: 5}}
  - {name: t006, options: {task: 6}}
  - {name: t007, options: {task: 7}}
  - {name: t008, options: {task: 8}}
  - {name: t009, options: {task: 9}}
  - {name: t010, options: {task: 10}}
  - {name: t011, options: {task: 11}}
  - {name: t012, options: {task: 12}}
  - {name: t013, options: {task: 13}}
  - {name: t014, options: {task: 14}}
  - {name: t015, options: {task: 15}}
  - {name: t016, options: {task: 16}}
  - {name: t017, options: {task: 17}}
  - {name: t018, options: {task: 18}}
  - {name: t019, options: {task: 19}}
  - {name: t020, options: {task: 20}}
  - {name: t021, options: {task: 21}}
  - {name: t022, options: {task: 22}}
  - {name: t023, options: {task: 23}}
  - {name: t024, options: {task: 24}}
  - {name: t025, options: {task: 25}}
  - {name: t026, options: {task: 26}}
  - {name: t027, options: {task: 27}}
  - {name: t028, options: {task: 28}}
  - {name: t029, options: {task: 29}}
  - {name: t030, options: {task: 30}}
  - {name: t031, options: {task: 31}}
  - {name: t032, options: {task: 32}}
  - {name: t033, options: {task: 33}}
  - {name: t034, options: {task: 34}}
  - {name: t035, options: {task: 35}}
  - {name: t036, options: {task: 36}}
  - {name: t037, options: {task: 37}}
  - {name: t038, options: {task: 38}}
  - {name: t039, options: {task: 39}}
  - {name: t040, options: {task: 40}}
  - {name: t041, options: {task: 41}}
  - {name: t042, options: {task: 42}}
  - {name: t043, options: {task: 43}}
  - {name: t044, options: {task: 44}}
  - {name: t045, options: {task: 45}}
  - {name: t046, options: {task: 46}}
  - {name: t047, options: {task: 47}}
  - {name: t048, options: {task: 48}}
  - {name: t049, options: {task: 49}}
  - {name: t050, options: {task: 50}}
  - {name: t051, options: {task: 51}}
  - {name: t052, options: {task: 52}}
  - {name: t053, options: {task: 53}}
  - {name: t054, options: {task: 54}}
  - {name: t055, options: {task: 55}}
  - {name: t056, options: {task: 56}}
  - {name: t057, options: {task: 57}}
  - {name: t058, options: {task: 58}}
  - {name: t059, options: {task: 59}}
  - {name: t060, options: {task: 60}}
  - {name: t061, options: {task: 61}}
  - {name: t062, options: {task: 62}}
  - {name: t063, options: {task: 63}}
  - {name: t064, options: {task: 64}}
  - {name: t065, options: {task: 65}}
  - {name: t066, options: {task: 66}}
  - {name: t067, options: {task: 67}}
  - {name: t068, options: {task: 68}}
  - {name: t069, options: {task: 69}}
  - {name: t070, options: {task: 70}}
  - {name: t071, options: {task: 71}}
  - {name: t072, options: {task: 72}}
  - {name: t073, options: {task: 73}}
  - {name: t074, options: {task: 74}}
  - {name: t075, options: {task: 75}}
  - {name: t076, options: {task: 76}}
  - {name: t077, options: {task: 77}}
  - {name: t078, options: {task: 78}}
  - {name: t079, options: {task: 79}}
  - {name: t080, options: {task: 80}}
  - {name: t081, options: {task: 81}}
  - {name: t082, options: {task: 82}}
  - {name: t083, options: {task: 83}}
  - {name: t084, options: {task: 84}}
  - {name: t085, options: {task: 85}}
  - {name: t086, options: {task: 86}}
  - {name: t087, options: {task: 87}}
  - {name: t088, options: {task: 88}}
  - {name: t089, options: {task: 89}}
  - {name: t090, options: {task: 90}}
  - {name: t091, options: {task: 91}}
  - {name: t092, options: {task: 92}}
  - {name: t093, options: {task: 93}}
  - {name: t094, options: {task: 94}}
  - {name: t095, options: {task: 95}}
  - {name: t096, options: {task: 96}}
  - {name: t097, options: {task: 97}}
  - {name: t098, options: {task: 98}}
  - {name: t099, options: {task: 99}}
  - {name: t100, options: {task: 100}}
