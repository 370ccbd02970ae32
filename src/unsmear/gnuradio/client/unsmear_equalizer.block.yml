id: unsmear_equalizer
label: Unsmear Equalizer
category: '[Unsmear]'
flags: [python]

parameters:
- id: input
  label: Input
  dtype: enum
  options: [complex, float]
  option_labels: [Complex, Float]
  hide: part
- id: output
  label: Output
  dtype: enum
  options: [symbols, bits, llr]
  option_labels: [Symbols, Bits, LLRs]
  option_attributes:
    port: [byte, byte, float]
- id: llr_convention
  label: Positive LLR Means
  dtype: enum
  options: [gnuradio, unsmear]
  option_labels: ['1 (GNU Radio decoders)', '0 (unsmear)']
  hide: ${ 'none' if str(output) == 'llr' else 'all' }
- id: model
  label: Saved Model
  dtype: file_open
  default: ''
  hide: ${ 'none' if model else 'part' }
- id: modulation
  label: Modulation
  dtype: string
  default: qpsk
  hide: ${ 'all' if model else 'none' }
- id: custom_modulation
  label: Custom (Points, Labels)
  dtype: raw
  default: None
  hide: ${ 'all' if model else 'part' }
- id: synchronize
  label: Recover Timing, Carrier
  dtype: enum
  options: ['None', 'True', 'False']
  option_labels: [Only if blind, 'Yes', 'No']
- id: sps
  label: Samples/Symbol
  dtype: real
  default: '1'
  hide: ${ 'all' if model and str(synchronize) != 'True' else 'none' }
- id: equalizer
  label: Equalizer
  dtype: string
  default: ffe
- id: training
  label: Training Symbols
  dtype: raw
  default: '[]'
- id: tag
  label: Training Start Tag
  dtype: string
  default: corr_est
- id: retrain
  label: At Later Tags
  dtype: enum
  options: [fit, track]
  option_labels: [Fit afresh, Train on-line]
- id: worker
  label: Worker Command
  dtype: string
  default: unsmear
  hide: part

inputs:
- domain: stream
  dtype: ${ input }

outputs:
- domain: stream
  dtype: ${ output.port }

asserts:
- ${ sps >= 1 }

templates:
  imports: import unsmear_gnuradio
  make: |-
    unsmear_gnuradio.Equalizer(
        ${custom_modulation} or ${modulation},
        training=${training}, model=${model}, equalizer=${equalizer}, sps=${sps}, tag=${tag},
        retrain='${retrain}', input='${input}', output='${output}', llr_convention='${llr_convention}',
        synchronize=${synchronize}, worker=${worker})

documentation: |-
  Equalizes a stream, and can recover its timing and carrier.

  It trains on the training symbols (indices, bits or points), which begin at each tagged sample, or starts from a saved model. The first output of each frame carries the same tag.

  Recover Timing, Carrier: runs the whole receiver, at any Samples/Symbol from 1, and outputs zeros without lock. With no training symbols it is blind. Without recovery, Samples/Symbol is an integer.

  Equalizer: auto, ffe, dfe, volterra, lre, fnm or trellis, with any settings, as in dfe:taps=31,feedback=3,adapt=true.

  Custom (Points, Labels): a pair such as ([-3, -1, 1, 3], [0, 1, 3, 2]), which overrides Modulation.

  Worker Command: the name or path of the unsmear command, which runs the equalizer in a child process.

file_format: 1
