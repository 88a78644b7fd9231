"""The record schema and the payload encoding. docs/format.md specifies both."""
