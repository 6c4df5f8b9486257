"""One module for each value of `command`, each with `main(workspace, out)`."""
