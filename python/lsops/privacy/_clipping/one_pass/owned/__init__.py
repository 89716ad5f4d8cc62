"""Rows that each have an owner: tokens sent to experts or picked by a mask, bags and graphs.

One fact is kept true: an example's rows, in their order, are those that it would have alone.
``places`` and ``segments`` have the functions that make such rows or put them back. To any other
function each row is an example of its own, so that ``rows`` can use the ordinary rules.
"""
