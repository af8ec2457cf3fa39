# make install and make uninstall. kmoed finds its CUDA module from its own path, so both always follow PREFIX.
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
SYSCONFDIR ?= $(if $(filter /usr /usr/,$(PREFIX)),/etc,$(PREFIX)/etc)
LDCONFIG ?= /sbin/ldconfig

ROOT = $(DESTDIR)$(PREFIX)
CONFIGURATION = $(DESTDIR)$(SYSCONFDIR)/kmoe/kmoed.conf
GATEWAY_CONFIGURATION = $(DESTDIR)$(SYSCONFDIR)/kmoe/gateway.conf
# With a second argument, the system's unit becomes a template.
fill_in = sed -e 's|@PREFIX@|$(PREFIX)|g' -e 's|@SYSCONFDIR@|$(SYSCONFDIR)|g' -e 's|@NAME@|$(or $2,kmoed)|' \
    -e 's|@INSTANCE@|$(if $2,@$2)|' -e 's|@INSTANCE_NOTE@|$(if $2, for $2)|' $1
install_text = install -D -m 644 /dev/stdin
check_prefix = $(if $(filter /%,$(firstword $(PREFIX))),,$(error PREFIX is "$(PREFIX)"; give an absolute path))
refresh_libraries = [ -n '$(DESTDIR)' ] || [ "$$(id -u)" != 0 ] || $(LDCONFIG)

.PHONY: install uninstall
install: all
	$(check_prefix)
	install -D -t '$(ROOT)/bin' $(BUILD)/bin/kmoed $(BUILD)/bin/kmoe $(BUILD)/bin/kmoe-convert
	[ ! -f '$(CUDA_MODULE)' ] || install -D -m 644 $(CUDA_MODULE) '$(ROOT)/$(CUDA_MODULE_PATH)'
	install -D -m 644 -t '$(DESTDIR)$(LIBDIR)' $(BUILD)/lib/$(LIBKMOE_SONAME)
	ln -sf $(LIBKMOE_SONAME) '$(DESTDIR)$(LIBDIR)/libkmoe.so'
	install -D -m 644 -t '$(ROOT)/include' $(LIBKMOE_HEADERS)
	$(call libkmoe_pc,$(LIBDIR),$(PREFIX)/include) | $(install_text) '$(DESTDIR)$(LIBDIR)/pkgconfig/kmoe.pc'
	install -D -m 644 -t '$(ROOT)/share/kmoe' proto/kmoe.proto
	install -D -m 644 -t '$(ROOT)/share/kmoe/tiny-austen' $(DEMO_MODEL)/* docs/demo/WORDNET-LICENSE
	install -D -m 644 -t '$(ROOT)/share/doc/kmoe' README.md LICENSE
	install -D -m 644 -t '$(ROOT)/share/doc/kmoe/docs' $(wildcard docs/*.*)
	$(call fill_in,systemd/kmoed.service.in) | $(install_text) '$(ROOT)/lib/systemd/system/kmoed.service'
	$(call fill_in,systemd/kmoed.service.in,%i) | $(install_text) '$(ROOT)/lib/systemd/system/kmoed@.service'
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
	$(RM) '$(ROOT)/bin/kmoed' '$(ROOT)/bin/kmoe' '$(ROOT)/bin/kmoe-convert'
	$(RM) $(foreach file,$(notdir $(LIBKMOE_HEADERS)),'$(ROOT)/include/$(file)')
	$(RM) $(foreach file,$(LIBKMOE_SONAME) libkmoe.so pkgconfig/kmoe.pc,'$(DESTDIR)$(LIBDIR)/$(file)')
	$(RM) $(foreach unit,system/kmoed system/kmoed@ system/kmoe-gateway user/kmoed,'$(ROOT)/lib/systemd/$(unit).service')
	$(RM) '$(ROOT)/lib/sysusers.d/kmoe.conf' '$(ROOT)/share/kmoe/kmoe.proto'
	$(RM) -r '$(ROOT)/lib/kmoe' '$(ROOT)/share/kmoe/tiny-austen' '$(ROOT)/share/doc/kmoe'
	! $(call fill_in,systemd/kmoed.conf.in) | cmp -s - '$(CONFIGURATION)' || $(RM) '$(CONFIGURATION)'
	! cmp -s systemd/gateway.conf '$(GATEWAY_CONFIGURATION)' || $(RM) '$(GATEWAY_CONFIGURATION)'
	for folder in '$(ROOT)/share/kmoe' '$(DESTDIR)$(SYSCONFDIR)/kmoe'; do \
	    [ ! -d "$$folder" ] || rmdir --ignore-fail-on-non-empty "$$folder"; \
	done
	$(refresh_libraries)
