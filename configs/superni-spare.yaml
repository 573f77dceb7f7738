# The 20 tasks that superni-100 leaves out, for choosing settings and comparing methods.
extends: superni-100
tasks:
  - {name: t101, options: {task: 101}}
  - {name: t102, options: {task: 102}}
  - {name: t103, options: {task: 103}}
  - {name: t104, options: {task: 104}}
  - {name: t105, options: {task: 105}}
  - {name: t106, options: {task: 106}}
  - {name: t107, options: {task: 107}}
  - {name: t108, options: {task: 108}}
  - {name: t109, options: {task: 109}}
  - {name: t110, options: {task: 110}}
  - {name: t111, options: {task: 111}}
  - {name: t112, options: {task: 112}}
  - {name: t113, options: {task: 113}}
  - {name: t114, options: {task: 114}}
  - {name: t115, options: {task: 115}}
  - {name: t116, options: {task: 116}}
  - {name: t117, options: {task: 117}}
  - {name: t118, options: {task: 118}}
  - {name: t119, options: {task: 119}}
  - {name: t120, options: {task: 120}}
