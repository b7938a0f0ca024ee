# The lean encoder under a transducer with a stateless decoder, helped in training by CTC.
extends: ctc
model:
  heads:
    transducer: {kind: transducer, units: char}
  decode: {head: transducer}
losses: {transducer: 0.5, ctc: 0.3, intermediate: 0.2}
