# The search consults a neural LM. First: sonant lm train TEXT --neural --out lm.sonant
extends: hybrid
lm: {neural: [lm.sonant]}
