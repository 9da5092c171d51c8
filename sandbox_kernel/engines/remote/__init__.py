"""The engine `remote`: boxes that a Hub's shared gateway runs."""
