"""Reading the blocks of a decoder off its stock modules, by what they hold and never by the family's name.

What looks the same from outside may not be, so a description is only a guess until a runner has checked it.
"""
