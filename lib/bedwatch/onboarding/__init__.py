"""Download a data set, draft a study for a directory of extracts, and check it: `fetch`, `init` and `check`."""
