"""Pickling a notebook's variables so that they behave as before, where pickle and cloudpickle alone would not.

Saved files name the functions here that begin with `load_`, and the class `arrays.Sharers`. Keep their names, modules,
arguments and attributes. Nothing here imports NumPy or pandas unless the notebook has done so.
"""
