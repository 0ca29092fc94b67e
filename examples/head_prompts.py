"""Prompts for `train_head.py`, written by a model. The two sets share no topic and no template."""

import itertools
import random

TOPICS = """
photosynthesis, the Roman Empire, black holes, healthy eating, machine learning, climate change, jazz music, chess,
volcanoes, the stock market, learning a language, electric cars, the human heart, gardening, ancient Egypt, democracy,
time management, the internet, coral reefs, baking bread, vaccines, football, Shakespeare, solar power, friendship,
travelling in Japan, databases, sleep, the French Revolution, dogs, photography, inflation, recycling, meditation,
the moon, running a small business, DNA, public speaking, computer security, rivers, coffee, painting, gravity,
social media, job interviews, honeybees, the Second World War, probability, yoga, smartphones, dinosaurs, poetry,
saving money, teamwork, the weather, robots, camping, philosophy, video games, the ocean, exercise, libraries, trains,
childhood, cooking pasta, the brain, deserts, advertising, electricity, films, city life, farming, stress, geometry
"""
TEMPLATES = [
    "Explain {} in simple terms.",
    "What should a beginner know about {}?",
    "Write a short story about {}.",
    "List five facts about {}.",
    "Why is {} important?",
    "Write an email to a colleague about {}.",
    "What are the advantages and disadvantages of {}?",
    "Give me some advice on {}.",
    "Summarize the history of {}.",
    "I have an exam on {} tomorrow. What should I revise?",
    "Write a poem about {}.",
    "What is a common misconception about {}?",
    "Write a Python function that has to do with {}.",
    "How will {} change in the future?",
    "Can you describe {} to me?",
    "Make up a math problem about {} and solve it.",
]

HELD_OUT = [
    "How do airplanes stay in the air?",
    "Who was Napoleon Bonaparte?",
    "My laptop will not turn on. What can I try?",
    "Suggest a plan for a weekend in Lisbon.",
    "What is the difference between a virus and a bacterium?",
    "Tell me a bedtime tale in which a fox finds a lantern.",
    "How do I reverse a linked list in Java?",
    "Draft a letter asking my landlord to fix the heating.",
    "Is it better to rent or to buy a home?",
    "What causes earthquakes?",
    "Teach me to play the guitar.",
    "Which books would you recommend to a teenager?",
    "How is cheese made?",
    "Compare cats and parrots as pets.",
    "What does a software tester do all day?",
    "Where does the English alphabet come from?",
]

EDITING = """Fix the spelling mistakes in this text, and change nothing else:

The town library will be closed for repairs from Monday to Thursday next week. During that time, borowed books can \
be returned through the slot beside the main door, and no fines will be charged. The reading group will meet in the \
comunity hall at the usual time. When we open again on Friday, there will be new shelves in the children's room, \
faster computers upstairs, and a quiet area for students. We thank you for your patiense and look forward to seeing \
you soon."""


def training_prompts(count: int) -> list[str]:
    pairs = list(itertools.product(TEMPLATES, (topic.strip() for topic in TOPICS.split(","))))
    return [template.format(topic) for template, topic in random.Random(0).sample(pairs, count)]
