# make install, uninstall and deb, and the manuals. kmoed finds its modules from its own path, so all follow PREFIX.
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
SYSCONFDIR ?= $(if $(filter /usr /usr/,$(PREFIX)),/etc,$(PREFIX)/etc)
ZSH_COMPLETIONS ?= $(PREFIX)/share/zsh/site-functions
LDCONFIG ?= /sbin/ldconfig
DEB_VERSION ?= $(VERSION)
MAINTAINER ?= kmoe project

ROOT = $(DESTDIR)$(PREFIX)
CONFIGURATION = $(DESTDIR)$(SYSCONFDIR)/kmoe/kmoed.conf
GATEWAY_CONFIGURATION = $(DESTDIR)$(SYSCONFDIR)/kmoe/gateway.conf
# With a second argument, the system's unit becomes a template.
fill_in = sed -e 's|@PREFIX@|$(PREFIX)|g' -e 's|@SYSCONFDIR@|$(SYSCONFDIR)|g' -e 's|@NAME@|$(or $2,kmoed)|' \
    -e 's|@INSTANCE@|$(if $2,@$2)|' -e 's|@INSTANCE_NOTE@|$(if $2, for $2)|' $1
install_text = install -D -m 644 /dev/stdin
check_prefix = $(if $(filter /%,$(firstword $(PREFIX))),,$(error PREFIX is "$(PREFIX)"; give an absolute path))
refresh_libraries = [ -n '$(DESTDIR)' ] || [ "$$(id -u)" != 0 ] || $(LDCONFIG)

PROGRAMS := kmoed kmoe kmoe-convert
MAN_PAGES := $(PROGRAMS:%=man/man1/%.1) man/man5/kmoed.conf.5 man/man5/kmoe-gateway.conf.5
COMPLETIONS := $(PROGRAMS:%=bash-completion/completions/%) $(PROGRAMS:%=fish/vendor_completions.d/%.fish)
DOCUMENTS = README.md LICENSE client/demo/README.md client/demo/WORDNET-LICENSE \
    $(wildcard docs/*.* client/examples/*.c client/examples/*.py)

.PHONY: install uninstall manuals deb
# The programs themselves are asked for their commands and options.
MANUALS := $(BUILD)/share/written
$(MANUALS): $(PROGRAMS:%=$(BUILD)/bin/%) $(wildcard systemd/packaging/man/*.py systemd/packaging/man/*.in)
	@echo 'WRITE $(@D)'
	$(RUN_TEST) python3 -B systemd/packaging/man/write.py $(BUILD)/bin $(@D)
	touch $@
manuals: $(MANUALS)
all: manuals

# CUDA, NVCC and CUDA_ARCHS reach the script only if the user has set them. Otherwise it looks for a CUDA 12.
deb: export MAINTAINER := $(MAINTAINER)
deb:
	systemd/dependencies build deb
	systemd/packaging/deb/build '$(BUILD)' '$(DEB_VERSION)' $(or $(PARALLEL),$(filter -j%,$(MAKEFLAGS)))

install: all manuals
	$(check_prefix)
	install -D -t '$(ROOT)/bin' $(PROGRAMS:%=$(BUILD)/bin/%)
	[ ! -f '$(CUDA_MODULE)' ] || install -D -m 644 $(CUDA_MODULE) '$(ROOT)/$(CUDA_MODULE_PATH)'
	[ ! -f '$(MPI_MODULE)' ] || install -D -m 644 $(MPI_MODULE) '$(ROOT)/$(MPI_MODULE_PATH)'
	install -D -m 644 -t '$(DESTDIR)$(LIBDIR)' $(BUILD)/lib/$(LIBKMOE_SONAME)
	ln -sf $(LIBKMOE_SONAME) '$(DESTDIR)$(LIBDIR)/libkmoe.so'
	install -D -m 644 -t '$(ROOT)/include' $(LIBKMOE_HEADERS)
	$(call libkmoe_pc,$(LIBDIR),$(PREFIX)/include) | $(install_text) '$(DESTDIR)$(LIBDIR)/pkgconfig/kmoe.pc'
	install -D -m 644 -t '$(ROOT)/share/kmoe' proto/kmoe.proto
	install -D -t '$(ROOT)/share/kmoe' systemd/nvidia-devices
	install -D -m 644 -t '$(ROOT)/share/kmoe/tiny-austen' $(DEMO_MODEL)/* client/demo/WORDNET-LICENSE
	for file in $(DOCUMENTS); do install -D -m 644 $$file '$(ROOT)/share/doc/kmoe/'$$file || exit; done
	for file in $(MAN_PAGES); do $(call fill_in,$(BUILD)/share/$$file) | $(install_text) '$(ROOT)/share/'$$file || exit; done
	for file in $(COMPLETIONS); do install -D -m 644 $(BUILD)/share/$$file '$(ROOT)/share/'$$file || exit; done
	install -D -m 644 -t '$(DESTDIR)$(ZSH_COMPLETIONS)' $(PROGRAMS:%=$(BUILD)/share/zsh/site-functions/_%)
	$(call fill_in,systemd/kmoed.service.in) | $(install_text) '$(ROOT)/lib/systemd/system/kmoed.service'
	$(call fill_in,systemd/kmoed.service.in,%i) | $(install_text) '$(ROOT)/lib/systemd/system/kmoed@.service'
	$(call fill_in,systemd/kmoed-hosts.service.in) | $(install_text) '$(ROOT)/lib/systemd/system/kmoed-hosts.service'
	$(call fill_in,systemd/kmoed-user.service.in) | $(install_text) '$(ROOT)/lib/systemd/user/kmoed.service'
	$(call fill_in,systemd/kmoe-gateway.service.in) | $(install_text) '$(ROOT)/lib/systemd/system/kmoe-gateway.service'
	[ -e '$(GATEWAY_CONFIGURATION)' ] || install -D -m 644 systemd/gateway.conf '$(GATEWAY_CONFIGURATION)'
	install -D -m 644 systemd/sysusers.conf '$(ROOT)/lib/sysusers.d/kmoe.conf'
	[ -e '$(CONFIGURATION)' ] || $(call fill_in,systemd/kmoed.conf.in) | $(install_text) '$(CONFIGURATION)'
	$(refresh_libraries)
	@echo 'Installed in $(ROOT). The service reads $(CONFIGURATION).'

# A configuration file that was edited stays.
uninstall:
	$(check_prefix)
	$(RM) $(foreach program,$(PROGRAMS),'$(ROOT)/bin/$(program)' '$(DESTDIR)$(ZSH_COMPLETIONS)/_$(program)')
	$(RM) $(foreach file,$(MAN_PAGES) $(COMPLETIONS),'$(ROOT)/share/$(file)')
	$(RM) $(foreach file,$(notdir $(LIBKMOE_HEADERS)),'$(ROOT)/include/$(file)')
	$(RM) $(foreach file,$(LIBKMOE_SONAME) libkmoe.so pkgconfig/kmoe.pc,'$(DESTDIR)$(LIBDIR)/$(file)')
	$(RM) $(foreach unit,system/kmoed system/kmoed@ system/kmoed-hosts system/kmoe-gateway user/kmoed,\
	    '$(ROOT)/lib/systemd/$(unit).service')
	$(RM) '$(ROOT)/lib/sysusers.d/kmoe.conf' '$(ROOT)/share/kmoe/kmoe.proto' '$(ROOT)/share/kmoe/nvidia-devices'
	$(RM) -r '$(ROOT)/lib/kmoe' '$(ROOT)/share/kmoe/tiny-austen' '$(ROOT)/share/doc/kmoe'
	! $(call fill_in,systemd/kmoed.conf.in) | cmp -s - '$(CONFIGURATION)' || $(RM) '$(CONFIGURATION)'
	! cmp -s systemd/gateway.conf '$(GATEWAY_CONFIGURATION)' || $(RM) '$(GATEWAY_CONFIGURATION)'
	for folder in '$(ROOT)/share/kmoe' '$(DESTDIR)$(SYSCONFDIR)/kmoe'; do \
	    [ ! -d "$$folder" ] || rmdir --ignore-fail-on-non-empty "$$folder"; \
	done
	$(refresh_libraries)
