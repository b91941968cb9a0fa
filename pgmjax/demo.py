"""Find the vowels of English with no labels: `python -m pgmjax.demo`."""

import re
import string
from pydoc_data.topics import topics

import jax
import numpy as np
from jaxtyping import Int

import pgmjax as pg

ALPHABET = string.ascii_lowercase + " "
CHARACTERS = 20_000
RESTARTS = 40


def letters() -> Int[np.ndarray, " T"]:
    """The start of Python's own help text, with one space for each run of other characters."""
    text = re.sub("[^a-z]+", " ", " ".join(topics.values()).lower())
    return np.array([ALPHABET.index(letter) for letter in text[:CHARACTERS]])


def main() -> None:
    x = letters()
    print(f"Fitting a two-state HMM to {len(x):,} letters, from {RESTARTS} random starts...")
    print(f"Running on {pg.kernel_info()}.")
    first, rest = jax.random.split(jax.random.key(0))
    start = pg.HMM.from_data(
        first, [x], pg.emissions.Categorical, num_states=2, num_symbols=len(ALPHABET)
    )
    fit = pg.em(start, [x], restarts=RESTARTS, key=rest, accelerate=True, max_steps=1000)
    print(f"Best log-likelihood {fit.log_likelihood:,.1f}, in {fit.steps} steps: {fit.message}\n")

    probs = np.asarray(fit.model.emission.probs)  # type: ignore[attr-defined]
    for state, row in enumerate(probs):
        own = [ALPHABET[i] for i in np.argsort(-row) if row[i] > probs[1 - state, i]]
        shown = " ".join("(space)" if letter == " " else letter for letter in own)
        print(f"State {state} emits more of: {shown}")


if __name__ == "__main__":
    main()
