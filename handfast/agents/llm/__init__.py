"""Calls to language models: typed answers, tools, and a record that lets a conversation go on after a crash."""
