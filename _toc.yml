format: jb-book
root: chapters/welcome
parts:
  - caption: Before you start
    chapters:
      - file: chapters/notation
  - caption: I. EM and its rate
    numbered: 2
    chapters:
      - file: chapters/01-haplotype-problem
      - file: chapters/02-em-algorithm
      - file: chapters/03-rate-matrix
      - file: chapters/04-em-in-large-samples
  - caption: II. The Gibbs sampler
    numbered: 2
    chapters:
      - file: chapters/05-data-augmentation
      - file: chapters/06-minorization
      - file: chapters/07-gibbs-in-large-samples
  - caption: III. Monte Carlo EM
    numbered: 2
    chapters:
      - file: chapters/08-mixed-models
      - file: chapters/09-monte-carlo-em
      - file: chapters/10-ascent-mcem
      - file: chapters/11-stochastic-approximation
      - file: chapters/12-quasi-monte-carlo
      - file: chapters/13-spatial-model
  - caption: IV. Practice
    numbered: 2
    chapters:
      - file: chapters/14-many-loci
      - file: chapters/15-mixtures
      - file: chapters/16-your-own-model
  - caption: V. Larger models
    numbered: 2
    chapters:
      - file: chapters/17-slopes-nested-crossed
      - file: chapters/18-nonlinear-mixed-models
  - caption: Assignments
    chapters:
      - file: assignments/student/em
      - file: assignments/student/rate-matrix
      - file: assignments/student/gibbs
      - file: assignments/student/ascent-mcem
      - file: assignments/student/saem
      - file: assignments/student/qmc
  - caption: The library
    chapters:
      - file: chapters/library
      - file: chapters/reference/maximisers
      - file: chapters/reference/monte-carlo
      - file: chapters/reference/results
      - file: chapters/reference/information
      - file: chapters/reference/two-loci
      - file: chapters/reference/haplotypes
      - file: chapters/reference/mixed-models
      - file: chapters/reference/spatial
      - file: chapters/reference/mixtures
      - file: chapters/reference/own-model
      - file: chapters/reference/optional-members
      - file: chapters/reference/data-and-figures
  - caption: Appendices
    chapters:
      - file: chapters/guide
      - file: chapters/corrections
      - file: chapters/teaching
      - file: chapters/benchmarks
      - file: chapters/data
      - file: chapters/bibliography
      - file: chapters/subjects
