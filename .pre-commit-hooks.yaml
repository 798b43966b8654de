- id: handfast-check
  name: handfast check
  description: Refuses a commit whose contracts would break another team.
  # It imports your agents, so it runs in your project's own environment.
  language: system
  entry: handfast check
  args: [--against, "git:HEAD"]
  files: (\.py|pyproject\.toml|handfast\.json)$
  pass_filenames: false
