"""Support for other toolkits' configuration files."""
