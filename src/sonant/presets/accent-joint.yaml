# The default model, on batches with equal shares of each accent. --group-by names another label.
extends: ctc
group_by: accent
