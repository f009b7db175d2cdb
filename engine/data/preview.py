"""One row of a data set as a person reads it."""

from itertools import groupby
from typing import Any

from pagemoe.data.dataset import IGNORE_INDEX, Dataset

_END_CHARS = 200  # that are shown at each end of a long stretch
_END_STRETCHES = 4


def marked_example(data: Dataset, tokenizer: Any) -> str:
    """The first example, or else the first window, with « and » around the tokens that carry loss."""
    batch = data.first_row()
    inputs, labels = batch["input_ids"][0].tolist(), batch["shift_labels"][0].tolist()
    tokens = zip([*inputs, labels[-1]], [IGNORE_INDEX, *labels], strict=True)
    stretches = []
    for carries_loss, group in groupby(tokens, lambda token: token[1] != IGNORE_INDEX):
        text = tokenizer.decode([token for token, _ in group], clean_up_tokenization_spaces=False)
        if len(text) > 3 * _END_CHARS:
            text = f"{text[:_END_CHARS]} […] {text[-_END_CHARS:]}"
        stretches.append(f"«{text}»" if carries_loss else text)
    if len(stretches) > 2 * _END_STRETCHES:
        stretches[_END_STRETCHES:-_END_STRETCHES] = ["\n[…]\n"]
    # A terminal would obey control characters.
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in "".join(stretches))
