"""The laboratory's commands. They import what is slow in their bodies, to keep --help quick."""
