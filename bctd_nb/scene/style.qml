<!DOCTYPE qgis>
<qgis version="3.22" styleCategories="Symbology">
  <renderer-v2 type="categorizedSymbol" attr="type">
    <categories>
      {%- for name in colours %}
      <category value="{{ name }}" label="{{ name }}" symbol="{{ loop.index0 }}" render="true"/>
      {%- endfor %}
    </categories>
    <symbols>
      {%- for colour in colours.values() %}
      <symbol name="{{ loop.index0 }}" type="fill" alpha="1">
        <layer class="SimpleFill" enabled="1">
          <Option type="Map">
            <Option name="color" type="QString" value="{{ colour | join(',') }},50"/>
            <Option name="outline_color" type="QString" value="{{ colour | join(',') }},255"/>
            <Option name="outline_width" type="QString" value="0.5"/>
            <Option name="outline_width_unit" type="QString" value="MM"/>
            <Option name="style" type="QString" value="solid"/>
          </Option>
        </layer>
      </symbol>
      {%- endfor %}
    </symbols>
  </renderer-v2>
</qgis>
