# The default model, on batches balanced across accents. --group-by chooses another label.
extends: ctc
group_by: accent
