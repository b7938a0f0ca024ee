# Two stages and two tasks: the lower layers learn to spell first, then the whole model joins in.
extends: ctc
stages:
  - share: 0.1
    tasks:
      lower: {losses: {intermediate: 1}}
  - share: 0.9
    tasks:
      lower: {}  # The same name keeps its settings, optimiser state and place in the data.
      whole: {losses: {ctc: 1}, repeat: 4}
