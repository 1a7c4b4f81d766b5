"""`python -m apex doctor`: did it install, and is it fast?"""
