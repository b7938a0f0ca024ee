# Whole groups are held out and adapted to before they are scored, and that can stop the run.
extends: accent-maml
validation: {meta_test: {support: 3}, metric: loss, patience: 3}
