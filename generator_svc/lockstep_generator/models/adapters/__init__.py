"""LoRA adapters: reading what PEFT saves, and keeping it on the device beside the base model."""
