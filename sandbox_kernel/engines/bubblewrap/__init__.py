"""The engine `bubblewrap`: one bubblewrap process for each box, with no daemon."""
