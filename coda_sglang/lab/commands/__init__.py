"""The laboratory's commands. They import slow modules inside functions, to keep --help quick."""
