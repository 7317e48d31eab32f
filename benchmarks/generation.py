"""Times greedy generation with a pretrained model. Run it under torchrun, as `make bench` does."""

import functools
from typing import Any

from transformers import AutoTokenizer

import pretrained
import timing
from timing import Step

QUESTIONS = [
    "Why is the sky blue?",
    "Name a fruit.",
    "Explain to a child, in a few short sentences, how a bicycle stays upright while it moves.",
    "What is the difference between a compiler and an interpreter?",
]


def _generator(prompts: Any, tokens: int, model: Any) -> Step:
    options = {**prompts, "min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return lambda: model.generate(**options)


def main() -> None:
    parser = pretrained.parser(__doc__)
    parser.add_argument("--tokens", type=timing.positive, default=32, help="new ones in a row")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with timing.cold_mesh() as mesh:
        for index, models in enumerate(pretrained.models(options, mesh)):
            for rows in (len(chats),) if index else (1, len(chats)):
                prompts: Any = tokenizer.apply_chat_template(
                    chats[:rows], add_generation_prompt=True, padding=True, return_tensors="pt"
                )
                prepare = functools.partial(_generator, prompts, options.tokens)
                pretrained.check(steps := pretrained.steps(models, prepare))
                rounds = timing.take_turns(steps, options.rounds, steps_a_round=1)
                what = "one prompt" if rows == 1 else f"a padded batch of {rows}"
                title = f"{models.title}, {options.tokens} greedy tokens from {what}"
                pretrained.say_rates(title, rounds, rows * options.tokens)


if __name__ == "__main__":
    main()
