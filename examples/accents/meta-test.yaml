# Validation holds out whole groups, and adapts to each before scoring it. Early stopping uses
# that score.
extends: accent-maml
validation: {meta_test: {support: 3}, metric: loss, patience: 3}
