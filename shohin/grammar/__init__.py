"""Constrained output: regular expressions, grammars, JSON Schema, choices and rules about tokens."""

from shohin.grammar.compiler import Compiler, Spec
from shohin.grammar.constraints import (
    AllowListConstraint,
    Constraint,
    GrammarConstraint,
    LengthConstraint,
    SequenceConstraint,
    TokenConstraint,
)
from shohin.grammar.matcher import Matcher, Reasoning
from shohin.grammar.ready import A_N_B_N, ARITHMETIC, CSV_ROW, JSON
from shohin.grammar.recognizer import Recognizer
from shohin.grammar.vocabulary import GrammarVocabulary

__all__ = [
    "ARITHMETIC",
    "A_N_B_N",
    "CSV_ROW",
    "JSON",
    "AllowListConstraint",
    "Compiler",
    "Constraint",
    "GrammarConstraint",
    "GrammarVocabulary",
    "LengthConstraint",
    "Matcher",
    "Reasoning",
    "Recognizer",
    "SequenceConstraint",
    "Spec",
    "TokenConstraint",
]
