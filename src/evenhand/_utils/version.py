"""The package version, which the build backend reads from this file."""

VERSION = "0.4.0"
