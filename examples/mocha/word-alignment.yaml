# The latency loss takes its boundaries from an offline model's forced alignment:
#   sonant align OFFLINE DATA:train --format ctm --out words.ctm
extends: mocha
data: {train: {timings: {words: words.ctm}}}
model: {heads: {attention: {boundaries: {head: null, segmentation: words}}}}
