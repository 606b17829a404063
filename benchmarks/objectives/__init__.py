"""DPO, GRPO, reward models, distillation and classification, beside TRL."""
