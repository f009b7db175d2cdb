"""What reading data found, beside its tokens."""

from dataclasses import dataclass, field

# With `chat.messages.Correction`, the ways in which data can give other tokens than version 0.1.0 trained on.
TABLES_CORRECTED = "CSV and TSV files are read as rows, not as prose"
FOLDERS_CORRECTED = "of a data set's folder, only the data is learnt"


@dataclass
class DataNotes:
    truncated: int = 0  # examples that were cut to `seq_len` and kept
    dropped: int = 0  # examples that were left out because no token with loss fits in `seq_len`
    dropped_reasoning: int = 0  # replies whose reasoning the template leaves out
    left_out: list[str] = field(default_factory=list)  # files in a data set's folder that are not the chosen data
    corrections: set[str] = field(default_factory=set)
    end_tokens: list[int] = field(default_factory=list)  # that the chats teach the model to close a turn with
