# kmoe and libkmoe. All but main is an archive, which the unit tests link too; kmoe links it statically.
LIBKMOE_SONAME := libkmoe.so.0
LIBKMOE_OBJECTS := $(call objects,$(wildcard client/lib/*.c client/text/*.c))
LIBKMOE_HEADERS := $(wildcard client/*/kmoe*.h)
CLIENT_ARCHIVE := $(BUILD)/obj/client.a
$(CLIENT_ARCHIVE): $(call objects,$(filter-out client/cli/main.c client/examples/%,$(call sources,client)))

$(BUILD)/bin/kmoe: $(call objects,client/cli/main.c) $(CLIENT_ARCHIVE) $(PROTO_ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(CLIENT_LIBS) -o $@

$(BUILD)/lib/$(LIBKMOE_SONAME): $(LIBKMOE_OBJECTS) $(PROTO_ARCHIVE) client/lib/kmoe.map
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,$(@F),--version-script=client/lib/kmoe.map $(filter-out %.map,$^) $(CLIENT_LIBS) -o $@
	ln -sf $(@F) $(@D)/libkmoe.so

# $(call libkmoe_pc,LIBDIR,INCLUDEDIR) prints the pkg-config file for a library and headers in those folders.
libkmoe_pc = sed -e 's|@LIBDIR@|$1|' -e 's|@INCLUDEDIR@|$2|' -e 's|@VERSION@|$(VERSION)|' client/lib/kmoe.pc.in

# With PKG_CONFIG_PATH=$(BUILD)/lib/pkgconfig, a program builds against libkmoe before it is installed.
$(BUILD)/lib/pkgconfig/kmoe.pc: client/lib/kmoe.pc.in $(LIBKMOE_HEADERS) Makefile
	install -D -m 644 -t $(BUILD)/include $(LIBKMOE_HEADERS)
	@mkdir -p $(@D)
	$(call libkmoe_pc,$${pcfiledir}/..,$${pcfiledir}/../../include) > $@

all: $(BUILD)/bin/kmoe $(BUILD)/lib/$(LIBKMOE_SONAME) $(BUILD)/lib/pkgconfig/kmoe.pc

# The compiler's own list of dependencies leaves out what .incbin reads. Link-time optimisation would lose its symbols.
$(call objects,client/gateway/page/page.c): $(wildcard $(addprefix client/gateway/page/*.,html css js svg))
$(call objects,client/gateway/page/page.c): OBJECT_FLAGS += -fno-lto

# For make lint: the example includes the header as an installed program does.
$(call objects,client/examples/example_client.c): OBJECT_FLAGS += -Iclient/lib
