"""How each kind of operation passes shares on. `operation.py` is the way in."""
