"""Items, their readers, and the prompts that put them to a model."""
