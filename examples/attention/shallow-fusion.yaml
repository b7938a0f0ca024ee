# Shallow fusion with a neural LM. First run: sonant lm train TEXT --neural --out lm.sonant
extends: hybrid
lm: {neural: [lm.sonant]}
