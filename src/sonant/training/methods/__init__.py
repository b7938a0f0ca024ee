"""Training methods: update rules such as MAML, and losses such as MBR and distillation."""
