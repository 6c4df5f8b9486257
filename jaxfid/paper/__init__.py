"""The paper's own analyses, claims and experiments, and its authors' released scores."""
