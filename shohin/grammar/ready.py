"""Grammars that are often wanted, as GBNF."""

ARITHMETIC = """\
root   ::= root [+-] term | term
term   ::= term [*/] factor | factor
factor ::= "(" root ")" | number
number ::= ("0" | [1-9] [0-9]*) ("." [0-9]+)?
"""

A_N_B_N = """\
root ::= "a" root "b" | "ab"
"""

CSV_ROW = r"""root   ::= field ("," field)*
field  ::= [^",\r\n]* | "\"" ([^"] | "\"\"")* "\""
"""

JSON = r"""root   ::= object | array | string | number | "true" | "false" | "null"
object ::= "{" space (member (comma member)* space)? "}"
array  ::= "[" space (root (comma root)* space)? "]"
member ::= string colon root
comma  ::= "," space
colon  ::= ":" space
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [+-]? [0-9]+)?
space  ::= (" " | "\n" [ \t]{0,32})?
"""
