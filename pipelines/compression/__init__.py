"""From any matrix to block low-rank factors. docs/architecture.md follows one block through."""
