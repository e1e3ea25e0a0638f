"""Teaches SmolLM2 to talk like a pirate, with LoRA adapters over its frozen int4 weights.

It needs `pip install 'tensord[torch]' transformers`, and gets its model as chat.py does.
"""

from typing import Any

import chat
import transformers

import tensord

ANSWERS = {
    "What colour is the sky?": "Arr, the sky be blue, matey!",
    "How many legs has a spider?": "Arr, a spider be havin' eight legs, matey!",
    "Where do penguins live?": "Arr, penguins be livin' in Antarctica, matey!",
    "What is the capital of Italy?": "Arr, the capital of Italy be Rome, matey!",
    "What do bees make?": "Arr, bees be makin' honey, matey!",
    "Which planet is the largest?": "Arr, the largest planet be Jupiter, matey!",
}
HELD_OUT = "What do cows drink?"
IGNORED = -100  # a label that the loss skips


def ask(tokenizer: Any, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def lesson(tokenizer: Any, question: str, answer: str) -> dict[str, Any]:
    prompt, reply = ask(tokenizer, question), tokenizer.encode(answer + tokenizer.eos_token)
    return {"input_ids": [prompt + reply], "labels": [[IGNORED] * len(prompt) + reply]}


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat.REPOSITORY)
    lessons = [lesson(tokenizer, question, answer) for question, answer in ANSWERS.items()]
    prompt = ask(tokenizer, HELD_OUT)
    with tensord.local() as client:
        model = client.load(chat.exported(chat.REPOSITORY))
        model = model.quantize("int4", name=model.name)  # in place of the float32 one
        print("Before:", model.generate(prompt, 24, tokenizer=tokenizer).wait().text)
        trainer = model.adapt(rank=8, seed=0).trainer("next_token", {"kind": "adamw", "lr": 1e-3})
        trainer.fit(lessons, epochs=2)
        print("After:", trainer.generate(prompt, 24, tokenizer=tokenizer).wait().text)


if __name__ == "__main__":
    main()
