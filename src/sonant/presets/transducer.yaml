# An RNN-T on the lean encoder, with a stateless prediction network and auxiliary CTC losses.
extends: ctc
model:
  heads:
    transducer: {kind: transducer, units: char}
  decode: {head: transducer}
losses: {transducer: 0.5, ctc: 0.3, intermediate: 0.2}
