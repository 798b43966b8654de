contracts:
  image: python:3.11
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0"
  script:
    # handfast comes from the URL that `handfast init` wrote in pyproject.toml, or else from the copy in wheels/.
    - pip install . $(ls wheels/handfast-*.whl 2>/dev/null)
    - handfast check --against "git:$CI_MERGE_REQUEST_DIFF_BASE_SHA" --format junit > contracts.xml
  artifacts:
    when: always
    reports:
      junit: contracts.xml
