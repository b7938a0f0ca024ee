"""The command line. Commands parse, call the library and print; they import it lazily."""
