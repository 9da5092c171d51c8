"""Events, and what each sandbox has used."""
