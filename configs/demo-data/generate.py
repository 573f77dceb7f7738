"""Writes the demo's synthetic rows beside this file. No test prompt occurs in training."""

import json
import random
from itertools import product
from pathlib import Path

TRAIN_ROWS, TEST_ROWS = 96, 40

PROBLEMS = {
    "billing": ["I was charged twice", "my invoice is wrong", "I need a refund", "my card payment failed"],
    "shipping": ["my parcel is late", "the courier never came", "tracking shows nothing", "the delivery got lost"],
    "account": ["I forgot my password", "I cannot log in", "my profile is locked", "my username changed"],
    "repairs": ["the screen is cracked", "the battery is dead", "the fan is very loud", "a button fell off"],
}
OPENINGS = ["Hello,", "Sorry, but", "Help,", "Once again"]
CLOSINGS = [".", ". Thanks.", ". Please advise.", " today."]
NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6}
GOODS = ["bagel", "muffin", "salad", "lemonade", "pancake", "cookie"]
ORDERS = ["Could I get {} {}s?", "{} {}s to go, please.", "We will have {} {}s.", "Just {} {}s for us.", "Add {} {}s."]
ROOMS = ["kitchen", "garage", "office", "bedroom", "hall"]
DEVICES = ["lamp", "fan", "heater", "radio"]
COMMANDS = ["Turn {0} the {1} in the {2}.", "Switch the {2} {1} {0}.", "I want the {1} {0} in the {2}.", "{2} {1} {0}!"]

TASKS = {
    "tickets": [
        (f"Ticket: {opening} {problem}{closing}", desk)
        for desk, problems in PROBLEMS.items()
        for problem, opening, closing in product(problems, OPENINGS, CLOSINGS)
    ],
    "orders": [
        (f"Order: {order.format(word, good)}", f"{number} x {good}")
        for (word, number), good, order in product(NUMBERS.items(), GOODS, ORDERS)
    ],
    "home": [
        (f"Home: {command.format(state, device, room)}", f"{room} {device} = {state}")
        for state, device, room, command in product(["on", "off"], DEVICES, ROOMS, COMMANDS)
    ],
}

if __name__ == "__main__":
    for name, pairs in TASKS.items():
        random.Random(0).shuffle(pairs)
        lines = [json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in pairs]
        Path(__file__).with_name(f"{name}-train.jsonl").write_text("".join(lines[:TRAIN_ROWS]))
        Path(__file__).with_name(f"{name}-test.jsonl").write_text("".join(lines[-TEST_ROWS:]))
