"""Items, their readers, prompts and graders."""
