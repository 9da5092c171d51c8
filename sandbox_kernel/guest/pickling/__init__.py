"""Pickling a notebook's variables so that they behave as before, where pickle and cloudpickle alone would not.

A saved file calls the functions here whose names begin with `load_`. Keep their names, modules and arguments.
Nothing here imports NumPy or pandas unless the notebook has done so.
"""
