PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test test-soak docs test-docs console test-web test-edges test-cluster test-releases test-deploy test-collector test-sign-in test-model bench chaos lint requirements

demo: .venv/product
	@$(BIN)/handfast demo

# The tests start hundreds of processes, and where Python may not write bytecode each would compile the package.
test: .venv/tools
	@$(BIN)/python -m compileall -q handfast tests/support tests/teams
	$(BIN)/pytest -n 4 --dist worksteal -m "not soak" $(ARGS)

# The tests that take long or start many processes, most of the manual's examples, and more seeds for the random tests.
# The examples' types are checked here too, which needs Node.js. Then examples/claims runs its own tests.
test-soak: .venv/tools
	$(BIN)/pytest -n 3 --dist worksteal -m soak $(ARGS)
	$(BIN)/pytest examples/claims

# Builds the manual as a static site, in site/. A broken link, or a page that the README does not list, fails it.
docs: .venv/tools
	rm -rf site
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site --doctree-dir .docs_cache . site
	@echo "Open site/index.html in a browser."

# The site's reference, its search in Chromium, and the mistakes that fail its build.
test-docs: docs
	$(BIN)/pytest tests/system/docs $(ARGS)

# Builds the console again if its source has changed. Needs Node.js.
console: .venv/tools
	$(BIN)/python hatch_build.py

# The console in Chromium, and the API under generated requests.
test-web: console .venv/schemathesis/bin/schemathesis
	cd console && npm run --silent check
	$(BIN)/pytest -n 2 tests/system/console tests/system/fuzz $(ARGS)

# Other brokers and languages. Needs Node.js, redis-server and rabbitmq-server.
test-edges: .venv/tools
	cd examples/typescript && npm ci --silent --ignore-scripts && npm run --silent build
	cd tests/system/edges && npm ci --silent --ignore-scripts
	$(BIN)/pytest -n 2 --dist worksteal tests/system/edges $(ARGS)

# Three nodes with TLS and a user for each team, under load and faults.
test-cluster: .venv/tools
	$(BIN)/pytest -s tests/system/cluster $(ARGS)

# Release 0.2.0, which is taken from the git history, beside this code on one mesh.
test-releases: .venv/tools
	$(BIN)/pytest -n 2 --dist worksteal tests/system/releases $(ARGS)

bench: .venv/tools
	$(BIN)/python benchmarks/throughput.py $(ARGS)

# Checks deploy/, with no container and no Kubernetes. Needs helm and docker-compose on PATH.
test-deploy: .venv/tools
	$(BIN)/pytest tests/system/deploy $(ARGS)

# Compose's collector.yaml on an OpenTelemetry Collector. One is built from Debian's packages, unless OTELCOL names one.
test-collector: .venv/tools $(if $(OTELCOL),,.venv/otelcol)
	$(BIN)/pytest tests/system/collector $(ARGS)

# The console's sign-in at a real identity provider, Debian's Glewlwyd. GLEWLWYD may name a folder where it is unpacked.
test-sign-in: console $(if $(GLEWLWYD),,.venv/glewlwyd/unpacked)
	$(BIN)/pytest tests/system/sign_in $(ARGS)

# MODEL_SERVER is a command that takes a port, and serves an OpenAI-compatible API there.
test-model: .venv/tools
	@test -n "$(MODEL_SERVER)" || { echo "Set MODEL_SERVER: see docs/contributing.md."; exit 2; }
	MODEL_SERVER="$(MODEL_SERVER)" $(BIN)/pytest tests/system/model $(ARGS)

chaos: .venv/tools
	cd tests && ../$(BIN)/python -m system.chaos $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy docs/site
	$(BIN)/lint-imports

# Pins the newest versions that fit pyproject.toml. Needs uv.
requirements:
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --upgrade \
		--all-extras --group dev pyproject.toml -o requirements-dev.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .
	@touch $@

.venv/tools: .venv/product
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	@touch $@

.venv/otelcol: tests/system/collector/main.go tests/system/collector/build | $(BIN)/pip
	tests/system/collector/build $@

# Installing the package would set up a database and start a service.
.venv/glewlwyd/unpacked: | $(BIN)/pip
	.ci/unpack-debian "$$(. /etc/os-release && echo $$VERSION_CODENAME)" $(@D) glewlwyd dbconfig-no-thanks
	@touch $@

# Apart, since it needs an older jsonschema-rs than handfast does.
.venv/schemathesis/bin/schemathesis: | $(BIN)/pip
	$(PYTHON) -m venv .venv/schemathesis
	.venv/schemathesis/bin/pip install --quiet schemathesis==4.32.5
