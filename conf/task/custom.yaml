# Your own rows: set task.path (or task.dataset), task.template and task.labels.
name: custom
