"""Upper limits on input sizes, which are checked before memory is allocated."""

MAX_GROUPS_PER_COLUMN = 250
MAX_GROUPS_PER_GROUPING = 1_000
# In characters. A group value or column name is repeated in every result row that refers to it.
MAX_NAME_LENGTH = 1_000
MAX_MEMBERS = 5_000
MAX_CLASSES = 200
# Memory for the accumulators and the arrays derived from them, excluding the input rows.
MAX_PROCESS_BYTES = 6 * 10**9
